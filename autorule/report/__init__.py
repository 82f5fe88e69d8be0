"""What a run did, as a page and as a model card. It reads files, and loads no model."""

from autorule.report.card import write_model_card
from autorule.report.page import write_page

__all__ = ["write_model_card", "write_page"]

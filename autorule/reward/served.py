"""A reward model behind vLLM's `/classify`."""

from collections.abc import Sequence

import numpy as np

from autorule.chat import Response
from autorule.config import RewardModelConfig
from autorule.errors import RequestError
from autorule.llm import Endpoint
from autorule.llm.replies import MALFORMED
from autorule.models import Pretrained
from autorule.reward.model import RewardEncoder, require_reward_model


class ServedRewardModel:
    """Sends token ids, so that the server sees just what the model would see in this process."""

    def __init__(self, source: Pretrained, config: RewardModelConfig) -> None:
        require_reward_model(source)
        self._endpoint = Endpoint(config, "reward_model")
        limit = min(
            config.max_tokens, self._endpoint.card.get("max_model_len") or config.max_tokens
        )
        self._encoder = RewardEncoder(
            source.chat_tokenizer("served reward model"), source.config(), limit
        )

    def score(self, responses: Sequence[Response]) -> np.ndarray:
        """NaN where the call failed."""
        inputs = [self._encoder.encode(response)[0]["input_ids"] for response in responses]
        return np.array([score for _, score in sorted(self._endpoint.each(self._one, inputs))])

    def _one(self, tokens: list[int]) -> float:
        # By default a sigmoid is applied to the score.
        request = {"input": tokens, "use_activation": False, "add_special_tokens": False}
        try:
            (score,) = self._endpoint.post("/classify", request, tokens)["data"][0]["probs"]
            return float(score)
        except (RequestError, *MALFORMED):
            return np.nan

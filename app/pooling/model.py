"""A pooling model as a front-end holds it. Built once."""

from typing import TYPE_CHECKING

from app.generation.model import ServedModel
from app.pooling.score_template import ScoreTemplate
from app.pooling.special_tokens import around_pair, around_text
from app.prompt import load_template
from app.prompt.tokens.tokenizer import tokenizer_for
from app.settings import Settings

if TYPE_CHECKING:
    from app.engine.client.checkpoint import Checkpoint


class PoolingModel(ServedModel):
    """It tokenizes, and renders conversations, as a model that generates does."""

    def __init__(self, checkpoint: "Checkpoint", settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        # Nothing is generated, so there are no calls to warn of, and no grammars that need a process.
        self.warnings = []
        self.compiler.close()

        assert checkpoint.pooling
        self.traits = traits = checkpoint.pooling
        tokenizer = checkpoint.tokenizer
        self.around_text = around_text(tokenizer)
        self.around_pair = self.around_text
        self.score_template = None
        if len(traits.labels) == 1:
            self.score_template = self._score_template(settings)
            if traits.separates_pairs:
                self.around_pair = around_pair(tokenizer, traits.has_token_types)

    def _score_template(self, settings: Settings) -> ScoreTemplate | None:
        """Only one that is asked for: a reranker's tokenizer often has its base model's template for chat."""
        tokenizer = self.checkpoint.tokenizer
        source, kwargs = None, {}
        if settings.chat_template:
            source = self.template
        elif self.traits.score_template_kwargs is not None:
            kwargs = dict(self.traits.score_template_kwargs)
            source = load_template(tokenizer, kwargs.pop("chat_template", "default"))
        if source is None:
            return None
        return ScoreTemplate(
            source,
            tokenizer_for(tokenizer, self.vocabulary),
            getattr(tokenizer, "special_tokens_map", {}),
            kwargs | settings.default_chat_template_kwargs,
            trust_control_tokens=settings.trust_control_tokens,
        )

"""A pretrained Hugging Face classifier with its base frozen. Only the LoRA adapters and the head train and travel."""

from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification


class Classifier(nn.Module):
    def __init__(
        self, outputs: int, pretrained: str, rank: int = 4, adapted: tuple[str, ...] = ("q_lin", "v_lin")
    ) -> None:
        super().__init__()
        base = AutoModelForSequenceClassification.from_pretrained(
            pretrained, num_labels=outputs, attn_implementation="eager"
        )
        adapters = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(adapted))
        self.network = get_peft_model(base, adapters)
        self.network.get_submodule("base_model.model.classifier").requires_grad_()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        # Given in full, the mask is used as it is. Otherwise its values are looked at, which rules out the fast path.
        hidden = (1.0 - attention_mask[:, None, None, :]).expand(-1, 1, input_ids.shape[1], -1) * -1e9
        return self.network(input_ids=input_ids, attention_mask=hidden).logits

"""transformers' BERT-base with random weights, on 32 sequences of 384 tokens, as a problem file."""

import torch
from transformers import BertConfig, BertModel


class Model(BertModel):
    def __init__(self) -> None:
        super().__init__(BertConfig())
        self.eval()


def get_inputs() -> list[torch.Tensor]:
    return [torch.randint(1000, (32, 384))]

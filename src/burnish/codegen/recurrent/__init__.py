"""The recurrent template: `nn.RNN`, `nn.LSTM` and `nn.GRU` with their weights on chip for all steps."""

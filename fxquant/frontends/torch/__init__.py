"""From an nn.Module to a program, through torch.export."""

"""What the stock `Trainer` and PEFT need to fine-tune a model."""

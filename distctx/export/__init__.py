"""Writing a model as a folder of safetensors files, which transformers and PEFT can load."""

"""The core for models that embed, classify or score. It knows no protocol."""

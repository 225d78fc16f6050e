"""A FastAPI shop with a support chat."""

from .align import match_model_names as match_model_names  # ALIAS

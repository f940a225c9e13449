"""Why a model expects what it does: the features that drive it, and each row's reasons."""

from fxquant.api.evaluating import evaluate_tasks

__all__ = ["evaluate_tasks"]

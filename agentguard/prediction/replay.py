"""What learned limits would have done to recorded runs."""

from agentguard._predictor.backtest import PolicyResult, Report, replay

__all__ = ["PolicyResult", "Report", "replay"]

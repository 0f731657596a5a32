"""What learned limits would have done to recorded runs."""

from agentguard._predictor.backtest import Report, replay

__all__ = ["Report", "replay"]

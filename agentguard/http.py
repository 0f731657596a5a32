"""Time across the wire: clients that stop at the deadline, and servers that continue it."""

from agentguard._http.client import budget_hidden, guard
from agentguard._http.middleware import BudgetMiddleware
from agentguard._http.wsgi import WSGIBudgetMiddleware

__all__ = ["BudgetMiddleware", "WSGIBudgetMiddleware", "budget_hidden", "guard"]

"""For plugins that add a command to ``agentguard``, by an entry point in the group ``agentguard.commands``."""

from agentguard._cli.files import refuse_to_overwrite_store
from agentguard._cli.options import plain, store_option

__all__ = ["plain", "refuse_to_overwrite_store", "store_option"]

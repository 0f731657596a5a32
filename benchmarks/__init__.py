"""Measurements beside peers. docs/performance.md has the figures and the commands."""

import os

# Otherwise these peers call out.
os.environ.update(LANGSMITH_TRACING="false", ORT_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true")

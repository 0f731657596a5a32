"""Chance for the pauses between tries. It leaves the user's seeded generator alone, and differs between forks."""

import random

jitter = random.SystemRandom()

"""Learned limits from the outside: ``history`` holds the record, ``live`` serves it, and ``replay`` tries it out."""

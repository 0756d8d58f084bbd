"""The second stage: find each pulse's time, kind and confidence."""

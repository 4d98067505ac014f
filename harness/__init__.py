"""What one run stands on: data, other networks, devices, speed and the run folder."""

__version__ = "0.4.0"

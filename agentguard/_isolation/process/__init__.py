"""Child processes whose whole trees can be ended."""

"""Estimates from configs alone how much memory a run will need on each device, and chooses settings that fit."""

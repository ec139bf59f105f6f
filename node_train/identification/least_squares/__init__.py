"""Fits a model with few parameters by Levenberg-Marquardt on free runs, in float64 on the CPU."""

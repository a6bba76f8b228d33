"""Forecasting a time series with a frozen language model."""

"""The controllers: they evaluate keys, delete garbage, release quota and record what they did."""

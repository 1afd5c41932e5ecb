"""Diagnosis: findings and comparisons, as plain functions of reports."""

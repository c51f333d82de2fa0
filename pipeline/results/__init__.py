"""Run folders, and the statistics, reports and exports that are made from them."""

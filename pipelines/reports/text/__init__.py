"""What a report says about runs, comparisons, datasets and exports."""

"""What a step costs: its work counted, or its time measured."""

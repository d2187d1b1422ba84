"""Motion and changes of colour that turn files into training clips."""

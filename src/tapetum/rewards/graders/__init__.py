"""The built-in graders: finding a response's answer, and comparing it with the row's."""

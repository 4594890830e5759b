"""The backward recurrence that the value functions and some transforms share."""

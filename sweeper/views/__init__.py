"""Views listen to a sweep and show or export it. They decide nothing."""

"""`hub report`: one web page that needs nothing outside itself."""

"""A hub that has joined another hub: sums go up, and models and outcomes come down."""

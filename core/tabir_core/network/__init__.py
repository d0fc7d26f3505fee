"""Who a party is, and how its messages become bytes."""

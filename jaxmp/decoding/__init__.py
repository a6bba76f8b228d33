"""Generation as a compiled loop on the devices."""

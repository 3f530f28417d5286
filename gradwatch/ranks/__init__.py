"""Where this process stands when it stalls, and how it compares with the other ranks of its job."""

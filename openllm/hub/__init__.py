"""Every network call. All of them go through `client.call`, which holds the timeouts, retries and messages."""

"""`dataperf run`: measuring a script that knows nothing of us."""

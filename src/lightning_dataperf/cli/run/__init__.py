"""`dataperf run`: measuring an unedited script."""

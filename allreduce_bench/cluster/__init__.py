"""Who runs it: launchers, hostfiles, the World, the watchdog and host facts."""

class FakeClock:
    """Moves only when told to. A sleep moves it, and then lets `meanwhile` act for other processes."""

    def __init__(self):
        self.now = 1000.0
        self.meanwhile = lambda: None

    def monotonic(self):
        return self.now

    def time_ns(self):
        return round(self.now * 10**9)

    def sleep(self, seconds):
        self.now += seconds
        self.meanwhile()

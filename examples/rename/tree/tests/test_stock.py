import unittest

from shop.stock import total
from shop.summary import figures, headline

SHELVES = {"tea": 10, "pot": 2}


class Stock(unittest.TestCase):
    def test_things_are_counted(self):
        self.assertEqual(total(SHELVES), 12)

    def test_the_headline_has_the_count_and_the_worth(self):
        self.assertEqual(headline(SHELVES), "12 things, worth 10900 cents")

    def test_a_dashboard_gets_figures_by_name(self):
        self.assertEqual(figures(SHELVES, ["total", "scarcest"]), {"total": 12, "scarcest": "pot"})

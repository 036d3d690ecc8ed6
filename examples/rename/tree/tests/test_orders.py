import unittest

import shop
from shop.cart import amount_due


class Orders(unittest.TestCase):
    def test_an_order_costs_the_sum_of_its_lines(self):
        self.assertEqual(shop.total({"tea": 2, "cup": 1}), 1700)

    def test_only_small_orders_pay_for_shipping(self):
        self.assertEqual(amount_due({"tea": 1}), 940)
        self.assertEqual(amount_due({"pot": 2}), 6400)

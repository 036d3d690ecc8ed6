import os

from planbus import App

app = App("desk")
app.a2a("shop", os.environ["SHOP_URL"], headers={"Authorization": os.environ["SHOP_TOKEN"]}, effect="write")

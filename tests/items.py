"""A dataset whose items a function makes."""

from torch.utils.data import Dataset


class Items(Dataset):
    def __init__(self, item, length=2):
        self.item, self.length = item, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index)

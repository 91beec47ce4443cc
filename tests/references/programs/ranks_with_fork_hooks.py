import hooked
import tools
from torch.utils.data import DataLoader


def main():
    reader = hooked.set_up()

    def train(rank):
        in_rank = hooked.seen(reader)
        tools.report(rank, in_rank, list(DataLoader([0], num_workers=1, collate_fn=lambda _: hooked.seen(reader))))

    tools.launch(train)


if __name__ == "__main__":
    main()

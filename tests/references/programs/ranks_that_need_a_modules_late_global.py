import options
import tools


def train(rank):
    tools.report(rank, options.LOADED, options.CONFIG)


if __name__ == "__main__":
    options.load()
    options.CONFIG["rate"] = 0.003
    tools.launch(train)

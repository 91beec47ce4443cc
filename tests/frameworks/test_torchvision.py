"""torchvision's datasets, unchanged. torchvision needs a torch of its own, so this runs in a second environment."""


def test_lsun_loads_through_spawned_workers(opted_in):
    opted_in(
        """
        import io, os
        import lmdb
        from PIL import Image
        from torch.utils.data import DataLoader
        from torchvision import datasets, transforms

        def write(name, shade):
            with lmdb.open(f"{name}_lmdb") as store, store.begin(write=True) as change:
                for n in range(2):
                    Image.new("RGB", (4, 4), (shade + n, 0, 0)).save(picture := io.BytesIO(), "png")
                    change.put(b"%d" % n, picture.getvalue())

        if __name__ == "__main__":
            write("bedroom_train", 10), write("tower_train", 20)
            scenes = datasets.LSUN(".", ["bedroom_train", "tower_train"], transforms.PILToTensor())
            loader = DataLoader(scenes, num_workers=2, multiprocessing_context="spawn")
            seen = [(int(picture[0, 0, 0, 0]), int(label)) for picture, label in loader]
            assert seen == [(10, 0), (11, 0), (20, 1), (21, 1)], seen
        """,
        stock_says="cannot pickle 'Environment' object",
    )

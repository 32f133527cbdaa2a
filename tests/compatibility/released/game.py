from PIL import Image


class Game:
    def reset(self, seed):
        self.left = 1 + seed % 3
        return "Play."

    def step(self, text):
        self.left -= 1
        shade = sum(text.encode()) % 256
        return [Image.new("RGB", (64, 64), (shade, 0, 0)), "More."], shade / 256, not self.left

"""A MONAI training script that knows nothing of this package. It prints its losses."""

import torch
from monai import transforms
from monai.data import DataLoader, Dataset, MetaTensor, create_test_image_3d
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from monai.utils import set_determinism

set_determinism(0)
keys = ("image", "label")
volumes = [create_test_image_3d(40, 40, 40, rad_max=8, num_seg_classes=1) for _ in range(6)]
prepare = transforms.Compose(
    [
        transforms.EnsureChannelFirstd(keys, channel_dim="no_channel"),
        transforms.ScaleIntensityd("image"),
        transforms.RandGaussianNoised("image", prob=1),
        transforms.RandSpatialCropd(keys, (32, 32, 32)),
        transforms.RandRotate90d(keys, prob=0.5),
    ]
)
samples = [dict(zip(keys, volume, strict=True)) for volume in volumes]
model = UNet(3, 1, 1, channels=(16, 32, 64), strides=(2, 2), num_res_units=2)
optimizer, dice = torch.optim.SGD(model.parameters(), 0.1), DiceLoss(sigmoid=True)
for batch in DataLoader(Dataset(samples, prepare), batch_size=2):
    optimizer.zero_grad()
    output = model(batch["image"])
    assert isinstance(output, MetaTensor)
    loss = dice(output, batch["label"])
    loss.backward()
    optimizer.step()
    print("loss", loss.item())

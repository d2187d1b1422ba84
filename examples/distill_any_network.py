import torch
from torchvision.models import mobilenet_v3_small, resnet18

from mattekd.distill import Distiller

student, teacher = mobilenet_v3_small(), resnet18().eval().requires_grad_(False)
images, labels = torch.rand(4, 3, 64, 64), torch.randint(1000, (4,))  # Your data go here.
distiller = Distiller(student, teacher, example=images)  # Prints the layers that it pairs.
optimizer = torch.optim.Adam([*student.parameters(), *distiller.parameters()])
for _ in range(10):
    with distiller.watching():
        logits, _ = student(images), teacher(images)
    optimizer.zero_grad()
    (torch.nn.functional.cross_entropy(logits, labels) + distiller.loss()).backward()
    optimizer.step()

"""The built-in parts. This is an ordinary plugin, and uses only fsz's public API."""

from fsz import Entry, hookimpl

FSZ_API = 1


def _entries(*rows: tuple[str, str, str]) -> list[Entry]:
    return [Entry(name, summary, f"{__name__}.{target}") for name, target, summary in rows]


@hookimpl
def fsz_backbones() -> list[Entry]:
    return _entries(
        ("conv4", "backbones.conv4:Conv4", "Four blocks of convolution, BatchNorm and pooling"),
        ("resnet12", "backbones.resnets:ResNet12", "The few-shot ResNet-12, 640 features"),
        ("resnet18", "backbones.resnets:ResNet18", "ResNet-18 from random weights, 512 features"),
        ("inknet", "backbones.inknet:InkNet", "For characters: centres the ink, and takes 8 views"),
        ("timm/*", "backbones.timm_models:TimmModel", "Any timm model, pretrained and frozen"),
        (
            "open_clip/*",
            "backbones.open_clip_models:OpenClip",
            "SigLIP or CLIP, which read text too, as in open_clip/timm/ViT-B-16-SigLIP",
        ),
        ("l2l/*", "backbones.l2l_models:L2lModel", "learn2learn's vision models, if installed"),
        ("identity", "backbones.identity:Identity", "Pixels, or precomputed features, as they are"),
    )


@hookimpl
def fsz_transforms() -> list[Entry]:
    return _entries(
        ("center", "transforms:Center", "Subtract the mean feature of the training classes"),
        ("l2", "transforms:UnitLength", "Scale each vector to unit length"),
        ("power", "transforms:Power", "A root of each feature's positive part"),
    )


@hookimpl
def fsz_prototypes() -> list[Entry]:
    return _entries(
        ("mean", "prototypes:Mean", "The class mean (MahiNet's Mem-1)"),
        ("all", "prototypes:All", "Every support feature (Mem-2)"),
        ("mean+all", "prototypes:MeanAndAll", "The mean and every support feature (Mem-3)"),
        ("local-descriptor", "local_descriptor:LocalDescriptor", "Shots weighted at each position"),
    )


@hookimpl
def fsz_heads() -> list[Entry]:
    return _entries(
        ("euclidean", "heads.metric:Euclidean", "Minus the distance to the nearest slot"),
        ("cosine", "heads.metric:Cosine", "The cosine to the nearest slot"),
        ("attention-knn", "heads.attention_knn:AttentionKnn", "MahiNet's learned top-K similarity"),
        ("relation", "heads.relation:Relation", "A network that scores query and class pairs"),
        ("linear", "heads.linear:Linear", "A linear layer for each episode, for an adapter"),
        ("learned-linear", "heads.linear:LearnedLinear", "A meta-learned layer of fixed ways"),
        ("classifier", "heads.classifier:Classifier", "A linear layer over the training classes"),
        ("memory-knn", "heads.memory_knn:MemoryKnn", "A classifier plus a KNN over a memory"),
        (
            "cosine-classifier",
            "heads.classifier:CosineClassifier",
            "Cosines to the training classes",
        ),
        ("matching", "heads.matching:Matching", "Attention over all shots"),
        ("feat", "heads.feat:Feat", "Prototypes adapted by self-attention"),
        ("ridge", "heads.ridge:Ridge", "Ridge regression in closed form"),
        ("svm", "heads.svm:Svm", "A multi-class support vector machine"),
        ("logistic", "heads.logistic:Logistic", "Logistic regression, as scikit-learn's"),
        (
            "discriminant",
            "heads.discriminant:Discriminant",
            "Distances under the shots' covariance",
        ),
        ("auto", "heads.auto:Auto", "Ridge regression and class names, which sets itself"),
        ("kernel-ridge", "heads.kernel_ridge:KernelRidge", "Kernel ridge regression"),
        ("zero-shot", "heads.named:ZeroShot", "Cosines to the classes' names"),
        ("tip-adapter", "heads.named:TipAdapter", "Names, plus a cache of the shots"),
        ("gda", "heads.named:Gda", "Names, plus Gaussian discriminant analysis"),
        ("proker", "heads.kernel_ridge:Proker", "Names, corrected by kernel ridge regression"),
        ("dn4", "heads.dn4:Dn4", "Nearest neighbours among local descriptors"),
        ("frn", "heads.frn:Frn", "The error of rebuilding a map from a class's descriptors"),
        ("bdc", "heads.bdc:Bdc", "Nearest mean of the channels' distance covariance"),
        ("tuned", "heads.tuned:Tuned", "Prototypes tuned by Adam in each episode"),
        ("bd-cspn", "heads.rectified:BdCspn", "Prototypes rectified by the queries"),
        ("laplacian", "heads.rectified:LaplacianShot", "Neighbouring queries agree on labels"),
        ("pt-map", "heads.pt_map:PtMap", "Queries shared out by optimal transport"),
        ("paddle", "heads.paddle:Paddle", "Soft k-means over the queries, with learned shares"),
    )


@hookimpl
def fsz_wrappers() -> list[Entry]:
    return _entries(("hierarchy", "hierarchy.wrapper:Hierarchy", "P(fine | coarse) × P(coarse)"))


@hookimpl
def fsz_adapters() -> list[Entry]:
    return _entries(
        ("gradient-steps", "gradient_steps:GradientSteps", "Gradient descent on the support set"),
        (
            "tuning",
            "tuning:Tuning",
            "AdamW on a pretrained backbone, with changed shots as queries",
        ),
    )


@hookimpl
def fsz_learners() -> list[Entry]:
    return _entries(
        ("episodic", "learners.episodic:Episodic", "The query loss of sampled episodes"),
        ("maml", "learners.meta:Maml", "The query loss after adapting to each episode"),
        ("reptile", "learners.meta:Reptile", "Steps towards each episode's adapted weights"),
        ("supervised", "learners.supervised:Supervised", "Batches over all training classes"),
        ("distillation", "learners.distillation:Distillation", "The last stage teaches the next"),
        ("memory", "learners.memory:Memory", "MahiNet's Algorithm 1: attention and memory"),
    )


@hookimpl
def fsz_datasets() -> list[Entry]:
    return _entries(
        ("glyphs", "datasets.glyphs:Glyphs", "Characters rendered from fonts; needs no download"),
        ("mcfs-omniglot", "datasets.omniglot:McfsOmniglot", "Omniglot, the MahiNet paper's split"),
        ("omniglot", "datasets.omniglot:Omniglot", "Omniglot, Vinyals' split"),
        ("cifar100", "datasets.cifar:Cifar100", "CIFAR-100, for --protocol supervised"),
        ("cifar-fs", "datasets.cifar:CifarFs", "CIFAR-100, Bertinetto's 64 / 16 / 20 classes"),
        ("fc100", "datasets.cifar:Fc100", "CIFAR-100, split by coarse class"),
        ("cub", "datasets.cub:Cub", "CUB-200-2011 birds, 100 / 50 / 50 classes"),
        (
            "tiny-imagenet",
            "datasets.tiny_imagenet:TinyImageNet",
            "200 classes at 64 px; our 100 / 50 / 50 split, and a hierarchy from WordNet",
        ),
        ("mini-imagenet", "datasets.imagenet:MiniImageNet", "Ravi's split, from your own copy"),
        ("tiered-imagenet", "datasets.imagenet:TieredImageNet", "Ren's split, from your own copy"),
        (
            "mcfs-imagenet",
            "datasets.imagenet:McfsImageNet",
            "MahiNet's classes, from your ImageNet",
        ),
    )


@hookimpl
def fsz_protocols() -> list[Entry]:
    return _entries(
        ("episodic", "protocols.episodic:Episodic", "N-way K-shot episodes of new classes"),
        ("supervised", "protocols.supervised:Supervised", "All classes at once, on new images"),
        ("meta-dataset", "protocols.meta_dataset:MetaDataset", "Variable ways and shots"),
        (
            "all-classes",
            "protocols.all_classes:AllClasses",
            "All classes at K shots, over several draws, on a fixed test split",
        ),
        ("open-set", "protocols.open_set:OpenSet", "Episodes with queries of unknown classes too"),
    )


@hookimpl
def fsz_trackers() -> list[Entry]:
    return _entries(("tensorboard", "tensorboard:TensorBoard", "Learning curves for TensorBoard"))


@hookimpl
def fsz_figures() -> list[Entry]:
    return _entries(
        ("memory", "figures:MemoryMap", "t-SNE of memory slots among image features"),
        ("descriptor-weights", "figures:DescriptorWeights", "Local weights over support images"),
    )
